package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/model/config"
)

func (a *app) dropInCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drop-in",
		Short:   `Serve Nomad's mode = "bridge" jobs, or stop doing so`,
		Example: "  nomad-bridge-cni drop-in install",
		Args:    cobra.NoArgs,
		RunE: a.runE(func(context.Context, []string) error {
			return usagef("drop-in: say install or remove")
		}),
	}
	cmd.AddCommand(&cobra.Command{
		Use:   "install [DIR]",
		Short: "Link the stock plugins' names to this binary, and print the cni_path line",
		Long: `Make links named loopback, bridge, firewall and portmap in DIR (default ` + dropin.DefaultDir + `).
Put the printed line in Nomad's client block and restart Nomad. It keeps the directories
of the client's cni_path. Running allocations are not disturbed.
Settings are read from ` + dropin.SettingsFile + `.`,
		Example: "  nomad-bridge-cni drop-in install",
		Args:    cobra.MaximumNArgs(1),
		RunE:    a.runE(a.installDropIn),
	}, &cobra.Command{
		Use:   "remove [DIR]",
		Short: "Hand running containers to the stock plugins, and delete the links",
		Long: `Give each running container the rules that the stock plugins expect. Then delete the
links in DIR (default ` + dropin.DefaultDir + `, and any directory that those containers were
attached through). Run it before you change cni_path.`,
		Example: "  nomad-bridge-cni drop-in remove",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.onHost(func(ctx context.Context, h *reconcile.Host) error { return a.removeDropIn(ctx, h, args) })(cmd, args)
		},
	})
	return cmd
}

func dropInDir(args []string) (string, error) {
	if len(args) == 0 {
		return dropin.DefaultDir, nil
	}
	if strings.ContainsAny(args[0], ":\"\n") {
		return "", usagef("DIR: %q cannot be part of cni_path; choose one without colons and quotes", args[0])
	}
	return filepath.Abs(args[0])
}

func (a *app) installDropIn(_ context.Context, args []string) error {
	dir, err := dropInDir(args)
	if err != nil {
		return err
	}
	err = a.locate()
	if err != nil {
		return err
	}
	// A line that lacked one of the client's directories would break its other networks.
	err = a.where.RequirePluginDirs()
	if err != nil {
		return usagef("%w; correct that, or set CNI_PATH", err)
	}
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	if err := dropin.Install(dir, binary); err != nil {
		return err
	}
	stock := a.stockPath(dir)
	if _, err := dropin.Real(config.TypeBridge, stock); err != nil && !dropin.ReadSettings().Builtin {
		a.notef("the drop-in needs the stock plugins: %v", err)
	}
	path := strings.Join(append([]string{dir}, stock...), ":")
	if a.json {
		return printJSON(a, struct {
			Dir     string `json:"dir"`
			CNIPath string `json:"cniPath"`
		}{dir, path})
	}
	return a.println(fmt.Sprintf("# Put this in the client block of Nomad's configuration, and restart Nomad.\ncni_path = %q", path))
}

// stockPath returns the directories that follow the drop-in's in cni_path.
func (a *app) stockPath(dropInDir string) []string {
	given := slices.DeleteFunc(slices.Clone(a.where.PluginDirs), func(dir string) bool { return dir == dropInDir })
	defaults := config.DefaultPluginPath()
	if len(given) > 0 && !slices.Equal(given, defaults) {
		return given
	}
	// Older Nomad releases report no plugin at all if cni_path has an empty or missing directory.
	return append(defaults[:1:1], slices.DeleteFunc(defaults[1:], func(dir string) bool {
		plugins, _ := os.ReadDir(dir)
		return len(plugins) == 0
	})...)
}

func (a *app) removeDropIn(ctx context.Context, h *reconcile.Host, args []string) error {
	dir, err := dropInDir(args)
	if err != nil {
		return err
	}
	removed, handed, err := dropin.Remove(ctx, h, dir)
	if a.json {
		return errors.Join(err, printJSON(a, struct {
			Removed    []string `json:"removed"`
			HandedOver []string `json:"handedOver"`
			Errors     []string `json:"errors"`
		}{listOf(removed), listOf(handed), messages(err)}))
	}
	return errors.Join(err, a.println(fmt.Sprintf("Removed %s, and handed %s to the stock plugins.",
		count(len(removed), "link"), count(len(handed), "running container"))))
}
