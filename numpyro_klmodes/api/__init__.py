"""The public calls. Each checks its arguments, and hands the work to the layers below."""
