"""Print policies and controllers as C99."""
