"""The manual's links, and the completeness of its reference."""

import re
import unittest

from manual.pages import PAGES, ROOT, prose

REFERENCE = PAGES[ROOT / "docs/reference.md"]
HEADERS = {path.name: path.read_text("utf-8") for path in ROOT.glob("include/convene/*.hpp")}


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def members(header, name):
    body = re.search(rf"(?ms)^(?:class|struct) {name} {{$(.*?)^}};", HEADERS[header])[1]
    return re.findall(r"(?m)^  (?!static)[\w:<>]+ (\w+)(?: = .*)?;", body)


class PagesTest(unittest.TestCase):
    def test_every_link_leads_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = (page.parent / path).resolve() if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_the_readme_lists_every_page(self):
        listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", PAGES[ROOT / "README.md"])
        self.assertEqual({ROOT / path for path in listed}, set(ROOT.glob("docs/*.md")))

    def test_the_reference_has_every_header_and_operation(self):
        sections = dict(re.findall(r"(?s)\[\*\*`(\S+)`\*\*\](.*?)(?=\[\*\*|\n\n)", REFERENCE))
        for name, text in HEADERS.items():
            self.assertTrue(f"{name}`" in REFERENCE or name == "convene.hpp", name)
            for operation in re.findall(r"auto (?!initiate)(\w+)\([^)]*Token&& token", text):
                self.assertRegex(sections.get(name, ""), rf"[`:]{operation}\(", name)

    def test_the_reference_has_every_option_and_setting(self):
        options, settings = members("options.hpp", "options"), members("config.hpp", "config")
        self.assertEqual(re.findall(r"`\.([a-z]+)`", REFERENCE), options)
        table = REFERENCE.partition("## Settings")[2]
        first_column = " ".join(re.findall(r"(?m)^\| (`.*?) \|", table))
        self.assertCountEqual(re.findall(r"`(\w+)`", first_column), settings)
        sources = "".join(path.read_text("utf-8") for path in ROOT.glob("lib/**/*.cpp"))
        read = set(re.findall(r'"(CONVENE_\w+)"', sources))
        self.assertEqual(set(re.findall(r"CONVENE_\w+", table)), read)
