"""Each mixer maps (hidden, context) to a tensor of the same shape as hidden: [batch, time, hidden]."""
