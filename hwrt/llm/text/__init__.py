"""Turn text and chats into token ids, and token ids back into text."""
