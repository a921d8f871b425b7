package integration

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// TestScripts runs the transcripts in testdata/script. As root their home lies
// where the store's owner cannot pass, as under /root.
func TestScripts(t *testing.T) {
	t.Parallel()
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script",
		Setup: func(env *testscript.Env) error {
			agent := os.Geteuid()
			if agent == 0 {
				agent = newUID()
			}
			env.Setenv("AGENT", strconv.Itoa(agent))
			env.Setenv("PATH", filepath.Dir(binary)+":/usr/bin:/bin")
			env.Setenv("ABADGE_SANDBOX_HOME", env.WorkDir+"/home")
			return os.Chmod(env.WorkDir, 0o700)
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// save FROM TO copies a file, and fills in $AGENT and $WORK.
			"save": func(ts *testscript.TestScript, _ bool, args []string) {
				text := strings.NewReplacer("$AGENT", ts.Getenv("AGENT"), "$WORK", ts.Getenv("WORK")).Replace(ts.ReadFile(args[0]))
				ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(text), 0o600))
			},
		},
	})
}
