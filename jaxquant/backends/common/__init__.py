"""What the backends share: operand representations, product strategies, and Ozaki's passes."""
