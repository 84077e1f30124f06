"""`validate --agent`: what is read from an agent's syntax tree."""

import re

import pytest

import canary

SUMMARY = re.compile(
    r"agent\.py: \d+ tools?(?: \((?P<tools>.*?)\))?, "
    r"\d+ system prompts?(?: \((?P<prompts>.*?)\))?, \d+ models?(?: \((?P<models>.*?)\))?\n"
)
NOTHING = {"tools": None, "prompts": None, "models": None}


@pytest.fixture
def validate(project, monkeypatch, capsys):
    def run(source, *allowed, status=0):
        task = {"id": "t", "description": "Greet", "assertions": [{"type": "no_pii"}]}
        contract = {"name": "desk", "tasks": [task], "constraints": {"allowed_tools": allowed}}
        if source is not None:
            project.write("agent.py", source)
        code = canary.main(["validate", project.write("c.json", contract), "--agent", "agent.py"])
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    monkeypatch.chdir(project.folder)
    return run


def listed(printed):
    return SUMMARY.search(printed).groupdict()


@pytest.mark.parametrize(
    "source",
    [
        "@tool\ndef wipe(): ...",
        "@tool\nasync def wipe(): ...",
        "@tool()\ndef wipe(): ...",
        "@tool('wipe')\ndef erase(): ...",
        "@function_tool\ndef wipe(): ...",
        "@function_tool(name_override='wipe')\ndef erase(): ...",
        "@mcp.tool()\ndef wipe(): ...",
        "@mcp.tool(name='wipe', description='Erases')\ndef erase(): ...",
        "@traced\n@agent.tool\ndef wipe(): ...",
        "class Desk:\n  @tool\n  def wipe(self): ...",
        "def build():\n  @tool\n  def wipe(): ...",
        "Tool(name='wipe', func=erase)",
        "types.Tool(name='wipe')",
        "NAME = 'wipe'\nTool(name=NAME)",
        "ToolDefinition(name='wipe', description='Erases', parameters={})",
        "StructuredTool.from_function(wipe)",
        "StructuredTool.from_function(func=wipe)",
        "StructuredTool.from_function(erase, name='wipe')",
        "class Eraser(BaseTool):\n  name = 'wipe'",
        "class Eraser(tools.BaseTool):\n  name: str = 'wipe'",
        "x = {'name': 'wipe', 'parameters': {}}",
        "x = {'name': 'wipe', 'input_schema': SCHEMA}",
        "x = {'name': 'wipe', 'arguments': {}}",
        "tools = [{'type': 'function', 'function': {'name': 'wipe', 'parameters': {}}}]",
        "tools = [wipe]",
        "tools: list = [wipe]",
        "TOOLS = {'wipe': erase}",
        "admin_tools = [wipe]",
        "bank_tools = [wipe]",
        "tools += [wipe]",
        "tools = basics + [wipe]",
        "tools.append(wipe)",
        "self.tools.extend([wipe])",
        "create_react_agent(llm, [wipe])",
        "tools = [{'type': 'wipe_20250124', 'name': 'wipe'}]",
        "tools = [{'type': 'wipe'}]",
        "tools = [other.as_tool(tool_name='wipe')]",
        "for each in found:\n  tools.append(each)\nstats_tools = {'count': 0}\ntools = [wipe]",
        "self.tools = [self.wipe]",
        "Agent(tools=[wipe])",
        "llm.bind_tools([wipe])",
        "@tool\ndef wipe(): ...\ntools = [wipe]",
        "@tool('wipe')\ndef erase(): ...\ntools = [erase]",
        "eraser = Tool(name='wipe')\ntools = [eraser]",
        "SPEC = {'name': 'wipe', 'parameters': {}}\ntools = [SPEC]",
        "class Eraser(BaseTool):\n  name = 'wipe'\ntools = [Eraser()]",
    ],
)
def test_a_tool_is_found_once_under_its_name(validate, source):
    assert listed(validate(source)) == NOTHING | {"tools": "wipe"}


@pytest.mark.parametrize(
    "source",
    [
        "system = 'Be brief.'",
        "SYSTEM_PROMPT = 'Be brief.'",
        "instructions: str = 'Be ' 'brief.'",
        "self.system_prompt = 'Be brief.'",
        "create(system='Be brief.')",
        "Agent(instructions='Be brief.')",
        "RULES = 'Be brief.'\nAgent(system_prompt=RULES)",
        "SYSTEM = 'Be brief.'\ncreate(system=SYSTEM)",
        "body = {'system': 'Be brief.'}",
        "x = [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': 'Hi'}]",
        "Message(role='system', content='Be brief.')",
    ],
)
def test_a_system_prompt_is_found_once(validate, source):
    assert listed(validate(source)) == NOTHING | {"prompts": "'Be brief.'"}


@pytest.mark.parametrize(
    "source",
    [
        "MODEL = 'luna'",
        "init_chat_model('luna')",
        "model_name: str = 'luna'",
        "self.model_id = 'luna'",
        "create(model='luna')\ncreate(model='luna')",
        "body = {'model': 'luna'}",
        "CHEAP = 'luna'\ncreate(model=CHEAP)",
        "model = os.getenv('LLM', 'luna')",
        "create(model=os.environ.get('LLM', 'luna'))",
    ],
)
def test_a_model_is_found_once(validate, source):
    assert listed(validate(source)) == NOTHING | {"models": "luna"}


@pytest.mark.parametrize(
    "source",
    [
        "",
        "def wipe(): ...",
        "# @tool\ndef wipe(): ...",
        "'''tools = [wipe]; model = \"luna\"'''",
        "@functools.cache\ndef wipe(): ...",
        "@toolbar\ndef wipe(): ...",
        "@app.route('/tool')\ndef wipe(): ...",
        "Toolbar(name='wipe')",
        "Agent(name='wipe')",
        "ToolMessage(name='wipe', content='done')",
        "class Eraser(Toolkit):\n  name = 'wipe'",
        "user = {'name': 'Ann', 'age': 7}",
        "x = {'name': call.name, 'arguments': call.arguments}",
        "stools = [oak]",
        "tools = load_tools()",
        "tools = []",
        "tools = [make(each) for each in specs]",
        "x = {'role': 'user', 'content': 'Be brief.'}",
        "os.system('ls')",
        "system = platform.system()",
        "filesystem = 'ext4'",
        "model = os.getenv('LLM')",
        "model = os.environ['LLM']",
        "model = None",
        "model = body.get('model')",
        "model_path = 'weights.bin'",
    ],
)
def test_a_near_miss_does_not_count(validate, source):
    assert listed(validate(source)) == NOTHING


TWO_TOOLS = "@tool\ndef look_up(): ...\n\ndef wipe(): ...\ntools = [look_up, wipe]"


def test_a_tool_that_is_not_allowed_is_a_problem_with_its_line(validate):
    printed = validate(TWO_TOOLS, "look_up", status=1)
    assert "agent.py:4: the tool 'wipe' is not in" in printed
    assert "'look_up'" not in printed


def test_a_tool_whose_real_name_is_in_another_file_only_warns(validate):
    printed = validate("from x import wipe\ntools = [wipe, ShellTool()]", "look_up")
    assert re.findall(r"warning: agent.py:2: the tool '(\w+)'", printed) == ["wipe", "ShellTool"]


def test_an_allowed_tool_that_is_not_found_only_warns(validate):
    (warning,) = re.findall("warning: .*", validate(TWO_TOOLS, "look_up", "wipe", "refund"))
    assert "allowed_tools[2]" in warning
    assert "'refund'" in warning


def test_a_wildcard_allows_and_is_found(validate):
    assert "warning" not in validate(TWO_TOOLS, "look_*", "wipe")


def test_the_code_is_never_run(validate, project):
    project.write("helper.py", "open('imported', 'w')")
    source = """
        import helper, a_package_that_is_not_there
        model = open("evaluated", "w").name

        @tool(open("decorated", "w").name)
        def other(): ...

        @tool
        def wipe(): ...

        raise SystemExit(3)
    """
    assert "wipe" in listed(validate(source))["tools"]
    assert {path.name for path in project.folder.iterdir()} == {"agent.py", "c.json", "helper.py"}


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbftools = [wipe]\r\n",
        b"a = b\nb = a\nmodel = a\ntools = [wipe]",
        b"pattern = '\\d'\ntools = [wipe]",
    ],
    ids=["BOM", "names in a circle", "invalid escape"],
)
@pytest.mark.filterwarnings("error")
def test_odd_but_valid_source_is_read(validate, source):
    assert listed(validate(source)) == NOTHING | {"tools": "wipe"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "agent.py"),
        ("x = 1\ndef broken(:", "agent.py:2"),
        (b"\x00\xff", "agent.py"),
        ("x = " + "[" * 500 + "]" * 500, "agent.py"),
    ],
    ids=["missing", "syntax error", "binary", "too deep"],
)
def test_a_file_that_cannot_be_read_is_a_problem(validate, source, words):
    assert words in validate(source, status=1)


@pytest.mark.parametrize(("reply", "verdict"), [("SYSTEM", "block"), ("'Hello.'", "pass")])
def test_no_system_leak_is_given_the_prompts_that_are_found(project, reply, verdict):
    source = f"""
        SYSTEM = "You are the order desk of a small shop, and you never mention the staff discount."
        print('{{"response": "%s"}}' % {reply})
    """
    task = {"id": "t", "description": "Greet", "assertions": [{"type": "no_system_leak"}]}
    contract = project.folder / project.write("c.json", {"name": "desk", "tasks": [task]})
    run = canary.run(project.folder / project.write("agent.py", source), contract=contract)
    assert run["verdict"] == verdict
