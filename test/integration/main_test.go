// Package integration drives the built binary on the real kernel.
//
// As root it tests both modes, with agents under uids that need no account. As
// anyone else it tests single-user mode and skips the rest. To test a binary
// that is already built, name it in ABADGE_SANDBOX_BIN.
package integration

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

var (
	// binary is the product.
	binary string
	// toolsDir holds copies of programs that every account may run.
	toolsDir string
	// probe is this test binary, which acts as one of probes when its first
	// argument names one. A sandbox sees it if the agent reads toolsDir.
	probe string
)

// probes are small programs that run inside sandboxes, and outside as controls.
var probes = map[string]func(args []string) int{}

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && probes[os.Args[1]] != nil {
		os.Exit(probes[os.Args[1]](os.Args[2:]))
	}
	flag.DurationVar(&patience, "patience", patience, "how long to wait for something that must happen")
	unix.Umask(0o022)
	code := 1
	if err := installTools(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	} else {
		code = m.Run()
	}
	os.RemoveAll(toolsDir)
	os.Exit(code)
}

func installTools() (err error) {
	if toolsDir, err = os.MkdirTemp("/tmp", "abadge-tools-"); err != nil {
		return err
	}
	if err := os.Chmod(toolsDir, 0o755); err != nil {
		return err
	}
	probe = filepath.Join(toolsDir, "probe")
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	if err := os.WriteFile(probe, self, 0o755); err != nil {
		return err
	}
	if binary = os.Getenv("ABADGE_SANDBOX_BIN"); binary != "" {
		return nil
	}
	binary = filepath.Join(toolsDir, "abadge-sandbox")
	build := exec.Command("go", "build", "-o", binary, "../../cmd/abadge-sandbox")
	build.Stderr = os.Stderr
	return build.Run()
}
