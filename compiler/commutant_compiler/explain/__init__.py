"""What a spec compiles to: bases, costs and groups, as text, JSON, LaTeX and pictures."""
