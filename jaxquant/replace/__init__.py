"""What the decorator does at each site: choose a precision, find the operands, bind a primitive."""
