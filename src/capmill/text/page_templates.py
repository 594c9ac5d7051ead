"""The Jinja environment of the HTML pages, which share a theme and a search."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def create_environment(package: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package), PackageLoader(__package__)])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
