"""`unitlik.fit`: a likelihood that the user writes."""
