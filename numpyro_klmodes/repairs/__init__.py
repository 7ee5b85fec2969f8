"""A better guide: the families that can be tried, and the search through them."""
