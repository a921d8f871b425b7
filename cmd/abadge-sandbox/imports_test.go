package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const internal = "abadge-sandbox/internal/"

// dependencies returns what the packages import, directly or not, from internal.
func dependencies(t *testing.T, packages ...string) (names []string) {
	t.Helper()
	out, err := exec.Command("go", append([]string{"list", "-deps"}, packages...)...).Output()
	for path := range strings.FieldsSeq(string(out)) {
		if name, ok := strings.CutPrefix(path, internal); ok {
			names = append(names, name)
		}
	}
	if err != nil || len(names) == 0 {
		t.Fatalf("go list %s: %v", packages, err)
	}
	return names
}

// Each list is all of ours that a package may import. So the front has no way to
// the store, the launcher none to a broker, and the policy none to either.
func TestImportBoundaries(t *testing.T) {
	const forPolicy = "account egress/rule item pattern policy/protocol policy/upstream wire "
	for name, allowed := range map[string]string{
		"mcp":    "version wire",
		"policy": forPolicy,
		"ns":     forPolicy + "link mask policy policyfs seccomp secret",
		"store":  "item secret sqlite",
	} {
		for _, imported := range dependencies(t, internal+name) {
			if imported != name && !slices.Contains(strings.Fields(allowed), imported) {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}

func TestOnlyTestsImportTestServers(t *testing.T) {
	for _, imported := range dependencies(t, ".", "../../packaging/...", "../../policies/...") {
		if strings.HasSuffix(imported, "test") {
			t.Errorf("the product imports %s", imported)
		}
	}
}
