// Command man writes the manual pages into a directory. It is a program of its
// own to keep a Markdown renderer out of the product.
package main

import (
	"log"
	"os"

	"github.com/spf13/cobra/doc"

	"abadge-sandbox/internal/cli"
	"abadge-sandbox/internal/version"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: man DIR")
	}
	// The flag's default would be printed.
	os.Unsetenv("ABADGE_SANDBOX_HOME")
	root := cli.Root()
	root.DisableAutoGenTag = true
	root.InitDefaultCompletionCmd()
	header := &doc.GenManHeader{Section: "1", Source: "abadge-sandbox " + version.Version, Manual: "abadge-sandbox manual"}
	if err := doc.GenManTree(root, header, os.Args[1]); err != nil {
		log.Fatal(err)
	}
}
