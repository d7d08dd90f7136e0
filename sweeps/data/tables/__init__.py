"""Tables of prompts and conversations, in any layout, with a message for each kind of bad input."""
