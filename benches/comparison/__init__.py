"""Measures Ringway beside Apache Kafka, in one run on one machine.

To add a workload, write a function from a broker and a scale to its figures, put it in a `Suite`
with the targets that judge it, and list the suite in `suites/__init__.py`.
"""
