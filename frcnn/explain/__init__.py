"""Explaining a run: where objects were lost, the errors, tested advice and the HTML report."""
