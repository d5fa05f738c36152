package cli

import (
	"context"
	"runtime"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// VersionLine is what the program prints with no arguments. Nomad takes the first
// semantic version in it for the plugin's.
func VersionLine() string { return config.PluginName + " v" + config.Release }

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the release number",
		Example: "  nomad-bridge-cni version --json",
		Args:    cobra.NoArgs,
		RunE:    a.runE(func(context.Context, []string) error { return a.printVersion() }),
	}
}

func (a *app) printVersion() error {
	if !a.json {
		return a.println(VersionLine())
	}
	return printJSON(a, struct {
		Version     string   `json:"version"`
		CNIVersions []string `json:"cniVersions"`
		Go          string   `json:"go"`
		Platform    string   `json:"platform"`
	}{config.Release, chain.Versions(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH})
}
