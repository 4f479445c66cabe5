"""What `unitlik.joint` needs beside the product likelihood: its rows, its subjects and its interval rule."""
