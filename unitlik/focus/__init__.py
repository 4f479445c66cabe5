"""Every way to name a quantity of interest, reduced to one `Focus`."""
