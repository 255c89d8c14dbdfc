from importlib.metadata import version

import jaxhpo


def test_version_is_that_of_the_installed_distribution():
    assert jaxhpo.__version__ == version("jaxhpo")
