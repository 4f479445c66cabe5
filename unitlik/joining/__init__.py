"""`unitlik.joint`, and what it needs beside the product likelihood: its rows, its subjects and its interval rule."""
