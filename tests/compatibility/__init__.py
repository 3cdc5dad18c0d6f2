"""Files that released versions wrote, and the tests that they still load.

The scripts that wrote them run only with those releases. They are in ``tests/released`` at commit ddae599.
"""
