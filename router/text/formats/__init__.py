"""The ways in which models write their reasoning and tool calls."""
