"""`unitlik.joint`, and what it needs beside the product likelihood: rows, subjects and a reference distribution."""
