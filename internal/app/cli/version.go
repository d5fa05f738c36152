package cli

import (
	"context"
	"runtime"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the release number",
		Example: "  nomad-bridge-cni version --json",
		Args:    cobra.NoArgs,
		RunE:    a.Run(func(context.Context, []string) error { return a.printVersion() }),
	}
}

func (a *app) printVersion() error {
	if !a.JSON {
		return a.Println(command.VersionLine(a.Name))
	}
	return command.PrintJSON(a.Program, struct {
		Version     string   `json:"version"`
		CNIVersions []string `json:"cniVersions"`
		Go          string   `json:"go"`
		Platform    string   `json:"platform"`
	}{config.Release, chain.Versions(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH})
}
