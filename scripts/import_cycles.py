"""Fails if an import cycle joins two directories of one crate. Usage: import_cycles.py SOURCE_DIRECTORY...

A file imports another if it names a path into it, in a `use` or elsewhere. Tests do not count.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

NOISE = re.compile(r"""//[^\n]*|r#".*?"#|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)'""", re.DOTALL)
INLINE_TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{.*", re.DOTALL)
TEST_FILES = re.compile(r"#\[cfg\(test\)\]\s*mod (\w+);")
USE = re.compile(r"\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def expand(tree: str) -> Iterator[str]:
    """The paths of a `use` tree such as `a::{b, c::{d, e}}`."""
    while match := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = (match[1] + item.strip() for item in match[2].split(","))
        tree = tree[: match.start()] + ", ".join(items) + tree[match.end() :]
    return (item.split()[0] for item in tree.split(",") if item.strip())


def module_of(path: Path) -> Module:
    parts = path.with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def resolve(path: str, origin: Module, modules: dict[Module, str]) -> Module | None:
    """The deepest module of this crate on a path."""
    names = [name for name in path.split("::") if name]
    if not names or (names[0] not in ("crate", "super", "self") and (*origin, names[0]) not in modules):
        return None
    for name in names:
        if name == "crate":
            origin = ()
        elif name == "super":
            origin = origin[:-1]
        elif (*origin, name) in modules:
            origin = (*origin, name)
        elif name != "self":
            break
    return origin


def imports(source: Path) -> dict[Module, set[Module]]:
    code = {
        module_of(path.relative_to(source)): INLINE_TESTS.sub("", NOISE.sub("", path.read_text()))
        for path in source.rglob("*.rs")
    }
    tests = [(*parent, name) for parent, text in code.items() for name in TEST_FILES.findall(text)]
    modules = {module: text for module, text in code.items() if module not in tests}
    graph = {}
    for module, text in modules.items():
        paths = [path for tree in USE.findall(text) for path in expand(tree)]
        paths += PATH.findall(USE.sub("", text))
        targets = (resolve(path, module, modules) for path in paths)
        graph[module] = {target for target in targets if target is not None and target != module}
    return graph


def cycles(graph: dict[Module, set[Module]]) -> Iterator[list[Module]]:
    """A cycle through each import that leaves its directory and leads back to where it started."""
    directories = {module[:-1] for module in graph if module}

    def directory(module: Module) -> Module:
        return module if module in directories else module[:-1]

    for start, targets in sorted(graph.items()):
        for target in sorted(targets):
            if directory(target) == directory(start):
                continue
            routes = [[start, target]]
            seen = {target}
            for route in routes:
                if route[-1] == start:
                    yield route
                    break
                routes += ([*route, step] for step in sorted(graph[route[-1]] - seen))
                seen |= graph[route[-1]]


def main() -> int:
    found = [(source, cycle) for source in sys.argv[1:] for cycle in cycles(imports(Path(source)))]
    for source, cycle in found:
        print(f"{source}: import cycle: " + " -> ".join("::".join(module) or "crate" for module in cycle))
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
