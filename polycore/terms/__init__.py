"""What the terms are: the options, their names, and the plan that makes them."""
