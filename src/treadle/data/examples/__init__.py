"""Questions and chats: from the user's file to rows with a loss on the answers."""
