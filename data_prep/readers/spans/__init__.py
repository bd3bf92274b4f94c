"""Tracing tools' exports: `exports` makes plain spans, `conventions` finds their messages, `model_calls` joins them."""
