"""What each operator is: typed views of nodes, and one table of traits."""
