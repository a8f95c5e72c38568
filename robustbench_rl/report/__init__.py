"""Tables, plots and the page. Imports no torch."""
