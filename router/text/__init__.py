"""Internal. Text in and out: templates, tokens, tool calls and grammars."""
