"""What only the swap to Relu needs: the hinge for each channel, and the search for how many to swap."""
