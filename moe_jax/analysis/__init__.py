"""Routing traces, sweeps and plans: their measures, figures and reports."""
