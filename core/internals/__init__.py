"""Every private interface of a library that fedbeam uses, in one module for each library.

Such an interface may move in any release. So pyproject.toml bounds the library's version from
above, and tests/core/internals has a test of each function here.
"""
