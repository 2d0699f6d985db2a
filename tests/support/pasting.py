"""Pastes each fix that a report offers, as a user would, and checks again.

`main` runs on a rig machine, and prints what came of each offer as JSON.
It reads only the text of a fix, since that is all that a user has.
"""

import ast
import json
import os
import re
import shlex
import subprocess
from itertools import groupby
from pathlib import Path

import yaml

from preflight import Status, inspect
from preflight.job.command import read_command
from preflight.job.launchers import accelerate, accelerate_flags, deepspeed, torchrun

GRAMMARS = {"torchrun": torchrun.LEGACY_GRAMMAR, "deepspeed": deepspeed.GRAMMAR, "accelerate": accelerate_flags.GRAMMAR}
ALWAYS_THE_LAUNCHERS = {*torchrun.RARELY_A_SCRIPTS, *deepspeed.RARELY_A_SCRIPTS, *accelerate.RARELY_A_SCRIPTS}
# A flag, a variable or an override, a launcher with flags, or a command that writes a file.
FOR_THE_JOB = re.compile(
    r"--|[A-Z_]+=\S*( \.\.\.)?$|[a-z_.]+=|export |unset |(accelerate launch|torchrun|deepspeed) -|echo .* >>? |sed -i "
)
MODEL_KEYWORDS = ("torch_dtype", "dtype", "device_map", "attn_implementation", "low_cpu_mem_usage")
PLACEHOLDER = re.compile(
    r"(?<![\w$-])(HOST|ADDRESS|FIRST_NODE|VALUE|NUMBER|FILE|PORT|SCRIPT|DIR|FOLDER|CLASS|N)\b|/path/"
)
KEY = re.compile(r'"?(?P<key>[\w.]+)"?: (?P<value>.*?)  # in (?P<file>[^,]+)(, under (?P<section>.+))?')
KEYWORD = re.compile(r"(?P<name>\w+)=(?P<value>.+?)  # (?P<file>\S+\.py):(?P<line>\d+)")
FILE_VARIABLE = re.compile(r"(?P<name>[A-Z_]+)=(?P<value>\S*)  # in (?P<file>.+)")
REMOVAL = re.compile(r"# remove (?P<name>\S+)( from (?P<file>\S+))?")


class NotPastable(Exception):
    """The line is no flag, variable or file line: it is for an admin, or needs a value that only the user knows."""


class Terminal:
    """A user's command, variables and files. Leaving the block puts the files back."""

    def __init__(self, argv):
        command, environ = read_command(argv, os.environ, Path.cwd())
        self.wrappers = list(command.words[: command.start])
        self.inner = list(command.inner)
        self.env = dict(os.environ)
        self.folder = environ.cwd
        self.saved = {}
        self.scripts = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for path, content in self.saved.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                path.write_bytes(content)

    @property
    def argv(self):
        return [*self.wrappers, *self.inner]

    def paste(self, line):
        if PLACEHOLDER.search(line):
            raise NotPastable
        forms = {KEY: self.set_key, KEYWORD: self.set_keyword, FILE_VARIABLE: self.set_in_file, REMOVAL: self.remove}
        for pattern, action in forms.items():
            found = pattern.fullmatch(line)
            if found:
                return action(**found.groupdict())
        if line.startswith("import ") and self.scripts:
            return self.add_import(line)
        text, _, replaced = line.partition("  # in place of ")
        for flag in re.findall(r"--[\w-]+", replaced):
            self.remove(flag)
        if re.fullmatch(r"[\w.]+", replaced):  # the key of an override
            self.inner = [word for word in self.inner if not word.startswith(f"{replaced}=")]
        return self.type(text)

    def type(self, line):
        """Paste a line of shell."""
        if not FOR_THE_JOB.match(line):
            raise NotPastable
        words = [word for word in shlex.split(self.expand(line), comments=True) if word != "..."]
        if words[0] in ("echo", "sed"):
            self.touch(words[-1])
            subprocess.run(line, shell=True, check=True, cwd=self.folder)
        elif words[0] == "unset":
            for name in words[1:]:
                self.set_variable(name, None)
        elif words[0] == "export" or re.match(r"[A-Z_]+=", words[0]):
            for word in words:
                if "=" in word:
                    self.set_variable(*word.split("=", 1))
        elif words[0] == "accelerate":
            self.launch_with_accelerate(words[2:])
        elif words[0] in GRAMMARS:
            self.set_flags(words[1:])
        elif words[0].startswith("-"):
            self.set_flags(words)
        elif "(" in line:
            raise NotPastable  # Python for the script, with no place named
        else:
            self.inner += words

    def expand(self, line):
        return re.sub(r"\$([A-Z_]+)", lambda found: self.env.get(found[1], ""), line)

    def set_variable(self, name, value):
        self.wrappers = [word for word in self.wrappers if not word.startswith(f"{name}=")]
        self.env.pop(name, None)
        if value is not None:
            self.env[name] = value

    def set_flags(self, words):
        if words[0] == "--":
            self.inner += words
            return
        starts = [index for index, word in enumerate(words) if word.startswith("--")]
        for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
            flag = words[start].partition("=")[0]
            place = self.remove(flag)
            if place is None or flag.lstrip("-").replace("-", "_") in ALWAYS_THE_LAUNCHERS:
                place = self.place_for(flag)
            self.inner[place:place] = words[start:end]

    def place_for(self, flag):
        """A launcher's flag goes before the script, and any other at the end."""
        name, start = self.launcher()
        is_the_launchers = name in GRAMMARS and flag in GRAMMARS[name].spellings()
        if is_the_launchers and flag != "--gradient_accumulation_steps":  # accelerate has one too
            return start
        return len(self.inner)

    def launcher(self):
        """Whose flags the command takes, and where they begin."""
        for index, word in enumerate(self.inner[:4]):
            name = os.path.basename(word)
            if name == "accelerate":
                return name, index + 2
            if name == "tune":
                return "torchrun", index + 2
            if name == "deepspeed":
                return name, index + 1
            if name == "torchrun" or name.startswith("torch.distributed."):
                return "torchrun", index + 1
        return None, 0

    def launch_with_accelerate(self, flags):
        if self.launcher()[0] != "accelerate":
            script = next(index for index, word in enumerate(self.inner) if word.endswith(".py"))
            self.inner = ["accelerate", "launch", *self.inner[script:]]
        self.set_flags(flags)

    def remove(self, name, file=None):
        """Take out a key of a file, or a flag with its value. Returns where the flag stood."""
        if file and file.endswith((".json", ".yaml", ".yml")):
            return self.set_key(name, None, file, None)
        if file and ".py:" in file:
            return self.remove_keyword(name, *file.split(":"))
        if not name.startswith("-"):
            raise NotPastable
        place = None
        for index, word in reversed(list(enumerate(self.inner))):
            flag, equals, _ = word.partition("=")
            if flag.replace("_", "-") != name.replace("_", "-"):
                continue
            following = self.inner[index + 1 : index + 2]
            has_value = following and not following[0].startswith("-") and not following[0].endswith(".py")
            end = index + 2 if has_value and not equals else index + 1
            del self.inner[index:end]
            place = index
        return place

    def set_key(self, key, value, file, section):
        path = self.touch(file)
        document = yaml.safe_load(path.read_text())
        *sections, key = f"{section}.{key}".split(".") if section else key.split(".")
        table = document
        for name in sections:
            table = table.setdefault(name, {})
        if value is None:
            del table[key]
        else:
            table[key] = yaml.safe_load(value)
        path.write_text(json.dumps(document) if path.suffix == ".json" else yaml.safe_dump(document))

    def set_in_file(self, name, value, file):
        path = self.touch(file)
        path.write_text(re.sub(rf"(?m)^{name}=.*", f"{name}={value}", path.read_text()))

    def set_keyword(self, name, value, file, line):
        """Put a keyword in the call on that line: the one that has it already, or else the innermost."""
        path = self.touch(file)
        tree = self.scripts.setdefault(path, ast.parse(path.read_text()))
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno == int(line)]
        having = [call for call in calls if any(keyword.arg == name for keyword in call.keywords)]
        if name in MODEL_KEYWORDS:
            calls = [call for call in calls if ast.unparse(call.func).endswith("from_pretrained")]
        with_keywords = [call for call in calls if call.keywords]
        call = (having or with_keywords or calls)[-1]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != name]
        call.keywords.append(ast.keyword(name, ast.Name(value)))
        path.write_text(ast.unparse(tree))

    def remove_keyword(self, name, file, line):
        path = self.touch(file)
        tree = self.scripts.setdefault(path, ast.parse(path.read_text()))
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and node.lineno == int(line):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg != name]
        path.write_text(ast.unparse(tree))

    def add_import(self, line):
        """Put an import at the top of the script that has just been edited."""
        for path, tree in self.scripts.items():
            tree.body.insert(0, ast.parse(line).body[0])
            path.write_text(ast.unparse(tree))

    def touch(self, name):
        """The path of a file that is about to change. Only the job's own may."""
        path = self.folder / name
        if not path.resolve().is_relative_to(Path.cwd()) and not path.is_relative_to(Path.home()):
            raise NotPastable
        self.saved.setdefault(path, path.read_bytes() if path.exists() else None)
        return path


def offers(fix):
    """The choices in a fix. Each is a run of indented lines."""
    runs = groupby(fix.splitlines(), key=lambda line: line.startswith("  "))
    return [[line.strip() for line in lines] for indented, lines in runs if indented]


def faults(argv, env, only=()):
    report = inspect(argv, env=env, only=only, timeout=60)
    return [finding for finding in report.findings if finding.status in (Status.WARN, Status.FAIL)]


def what_remains(argv, finding, lines, before):
    """What is wrong once an offer is pasted: the fault itself, or a new one of its check or of `launch`."""
    with Terminal(argv) as terminal:
        for line in lines:
            terminal.paste(line)
        after = faults(terminal.argv, terminal.env, only=sorted({finding.check, "launch"}))
    unrelated = {other.summary for other in before if other is not finding}
    remaining = []
    for other in after:
        is_milder = other.check != "launch" and other.status.severity < finding.status.severity
        if other.summary not in unrelated and not is_milder:
            remaining.append(f"{other.check}: {other.summary}")
    return remaining


def main(argv):
    before = faults(argv, dict(os.environ))
    results = []
    for finding in before:
        for lines in offers(finding.fix):
            result = {"check": finding.check, "summary": finding.summary, "lines": lines}
            try:
                result["remains"] = what_remains(argv, finding, lines, before)
            except NotPastable:
                result["remains"] = None
            results.append(result)
    print(json.dumps(results))
