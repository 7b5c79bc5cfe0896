"""The metadata is in pyproject.toml. This installs `configs/` and the import hook."""

from pathlib import Path

from setuptools import Distribution, find_namespace_packages, find_packages, setup

from distutils.command.install_data import install_data  # isort: skip  # setuptools supplies it.


class WithDataWhenEditable(Distribution):
    def has_data(self):
        """setuptools asks this before it copies data files into an editable install."""
        return True


class InstallIntoSitePackages(install_data):
    def finalize_options(self):
        super().finalize_options()
        # In a wheel, NAME.data/purelib is unpacked into site-packages.
        self.install_dir = str(Path(self.install_dir).with_name("purelib"))


configs = [
    f"mmdeform.configs.{name}" for name in find_namespace_packages("configs", ["*__pycache__"])
]

setup(
    packages=[*find_packages(include=["mmdeform*"]), "mmdeform.configs", *configs],
    package_dir={"mmdeform": "mmdeform", "mmdeform.configs": "configs"},
    data_files=[("", ["startup/mmdeform.pth", "startup/_mmdeform_startup.py"])],
    distclass=WithDataWhenEditable,
    cmdclass=dict(install_data=InstallIntoSitePackages),
)
