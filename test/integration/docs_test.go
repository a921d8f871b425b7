package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"abadge-sandbox/internal/policy"
)

// manual returns the text of each page by its path.
func manual(t *testing.T) map[string]string {
	docs, _ := filepath.Glob("../../docs/*.md")
	top, _ := filepath.Glob("../../*.md")
	if len(docs) == 0 {
		t.Skip("needs the source tree")
	}
	pages := map[string]string{}
	for _, path := range append(docs, top...) {
		data, err := os.ReadFile(path)
		must(t, err)
		pages[path] = string(data)
	}
	return pages
}

func blocks(page, language string) (found []string) {
	for _, m := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(page, -1) {
		found = append(found, m[1])
	}
	return found
}

func TestPolicyExamplesAreValid(t *testing.T) {
	checked := 0
	for path, page := range manual(t) {
		for _, example := range blocks(page, "toml") {
			var caller *policy.Caller
			if !strings.Contains(example, "agent =") {
				caller = &policy.Caller{Dir: "/srv/work"}
			} else if !strings.Contains(example, "[agent.") {
				example += "[agent.builder]\nuser = 'agent-2501'\nworkspace = '/srv/work'\n"
			}
			if _, err := policy.Parse([]policy.File{{Path: path, Data: []byte(example)}}, caller); err != nil {
				t.Errorf("%v\n%s", err, example)
			}
			checked++
		}
	}
	if checked < 10 {
		t.Errorf("found only %d examples", checked)
	}
}

func TestTheManualsTranscriptOfExplain(t *testing.T) {
	t.Parallel()
	page := manual(t)["../../docs/policy.md"]
	h := anyHost(t)
	_, grants, _ := strings.Cut(blocks(page, "toml")[0], "\n\n")
	h.setPolicy(grants)
	lines := strings.Split(strings.TrimSpace(blocks(page, "console")[0]), "\n")
	for i := 0; i < len(lines); i += 2 {
		if r := h.admin(strings.Fields(lines[i])[2:]...); !strings.Contains(r.stdout, lines[i+1]+"\n") {
			t.Errorf("%s\n%s%s", lines[i], r.stdout, r.stderr)
		}
	}
}

func TestTheManualsToolCalls(t *testing.T) {
	t.Parallel()
	page := manual(t)["../../docs/tools.md"]
	c := anyHost(t).serve(blocks(page, "toml")...)
	last := args{}
	lines := strings.Split(strings.TrimSpace(strings.Join(blocks(page, "mcp"), "")), "\n")
	for i := 0; i < len(lines); i += 2 {
		tool, arguments, _ := strings.Cut(lines[i], " ")
		arguments = strings.NewReplacer("RUN", fmt.Sprint(last["runId"]), "MOUNT", fmt.Sprint(last["mountId"])).Replace(arguments)
		text, refusal := c.try(tool, decode[args](t, arguments))
		if refusal != nil {
			text = fmt.Sprintf(`{"code": %q}`, refusal.Code)
		}
		got := decode[args](t, text)
		for key, want := range decode[args](t, strings.TrimPrefix(lines[i+1], "→")) {
			if have, ok := got[key]; !ok || !reflect.DeepEqual(have, want) {
				t.Errorf("%s: %s is not %v in %s", lines[i], key, want, text)
			}
		}
		last = last.with(got)
	}

	tools, err := c.session.ListTools(t.Context(), nil)
	must(t, err)
	for _, tool := range tools.Tools {
		for name := range tool.InputSchema.(map[string]any)["properties"].(map[string]any) {
			if !strings.Contains(page, "`"+tool.Name+"`") || !strings.Contains(page, "`"+name+"`") && !strings.Contains(page, "`"+name+"?`") {
				t.Errorf("the manual lacks %s's %s", tool.Name, name)
			}
		}
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages := manual(t)
	for path, page := range pages {
		for _, m := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(page, -1) {
			target := path
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(path), m[1])
			}
			headings := strings.NewReplacer(" ", "-", "'", "", "`", "", ",", "").Replace(strings.ToLower(pages[target]))
			if _, err := os.Stat(target); err != nil || m[2] != "" && !strings.Contains(headings, "#-"+m[2]+"\n") {
				t.Errorf("%s: %s leads nowhere", path, m[0])
			}
		}
	}
}
