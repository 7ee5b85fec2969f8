"""What is true: the modes of a posterior, their masses and draws from them."""
