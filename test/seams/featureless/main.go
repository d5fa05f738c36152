// Command featureless is the plugin with no feature listed. Tests run it to show that the core
// works by itself.
package main

import (
	"os"

	"nomad-bridge-cni/internal/app/cli"
)

func main() { os.Exit(cli.Main(nil)) }
