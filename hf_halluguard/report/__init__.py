"""Tables, plots and pages. Whatever a user or a model wrote stays text in them."""
