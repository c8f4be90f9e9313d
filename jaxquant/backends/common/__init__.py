"""What the backends share: the forms of an operand, the routes of a product, and Ozaki's passes."""
