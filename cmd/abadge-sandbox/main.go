// Command abadge-sandbox lets an untrusted agent use secrets without reading them.
package main

import (
	"os"

	"abadge-sandbox/internal/cli"
)

func main() { os.Exit(cli.Main()) }
