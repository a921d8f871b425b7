package ns

import (
	"fmt"
	"os"

	"github.com/opencontainers/runc/libcontainer"
	// Its C constructor enters the namespaces before the Go runtime starts.
	_ "github.com/opencontainers/runc/libcontainer/nsenter"
)

// The binary runs itself again under these names.
const (
	self         = "/proc/self/exe"
	launcherName = "abadge-sandbox: launcher"
	initName     = "abadge-sandbox:init"
	holderName   = "abadge-sandbox: idmap"
)

// The roles start here rather than in main. That keeps them on the first
// thread, as libcontainer requires, and skips the later packages' set-up.
func init() {
	switch {
	case os.Getenv("_LIBCONTAINER_INITPIPE") != "":
		exitOn(addLoopbackAddress())
		libcontainer.Init()
	case len(os.Args) == 2 && os.Args[1] == initName:
		runInit()
		os.Exit(1)
	case len(os.Args) > 0 && os.Args[0] == holderName:
		os.Exit(0)
	case len(os.Args) > 0 && os.Args[0] == launcherName:
		exitOn(runLauncher())
		os.Exit(0)
	}
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, os.Args[0]+":", err)
		os.Exit(1)
	}
}
