"""Holds the manual to its own links, and to the requests that the broker serves."""

import re
import zipfile
from pathlib import Path

from cluster import kafka_home
from wire import schema

ROOT = Path(__file__).resolve().parents[2]


def prose(page):
    """A page without its blocks of code, in which `#` begins no heading."""
    return "".join(page.read_text().split("```")[::2])


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def requests_of_apache():
    """The name, key and newest stable version of each request that its brokers serve."""
    (jar,) = (kafka_home() / "libs").glob("kafka-clients-*.jar")
    with zipfile.ZipFile(jar) as files:
        names = re.findall(r"common/message/(\w+)Request\.json", " ".join(files.namelist()))
    for name in names:
        request = schema(f"{name}Request")
        if "broker" in request.get("listeners", []):
            newest = int(request["validVersions"].split("-")[-1])
            yield name, request["apiKey"], newest - request.get("latestVersionUnstable", False)


def test_the_guide_to_moving_lists_the_requests_and_versions_that_are_missing(start):
    served = {
        api.api_key: api.max_version for api in start().connect().call("ApiVersions", 0).api_keys
    }
    absent, older = set(), set()
    for name, key, newest in requests_of_apache():
        if key not in served:
            absent.add(name)
        elif served[key] < newest:
            older.add((name, str(served[key]), str(newest)))

    guide = prose(ROOT / "docs/moving-from-apache.md")
    section = guide.partition("## What is missing")[2].partition("\n## ")[0]
    last_cells = " ".join(re.findall(r"\| ([^|\n]*) \|$", section, re.MULTILINE))
    assert set(re.findall(r"\b[A-Z][a-z]+[A-Z]\w+", last_cells)) == absent
    assert set(re.findall(r"\| (\w+) \| (\d+) \| (\d+) \|", section)) == older
