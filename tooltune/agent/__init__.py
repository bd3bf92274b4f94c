"""The LangGraph tool loop."""
