package dropin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

var _ hostcommand.PluginCommander = Feature{}

// commands is one run of `drop-in`.
type commands struct{ *hostcommand.Program }

// PluginCommands brings `drop-in`.
func (Feature) PluginCommands(p *hostcommand.Program) []*cobra.Command {
	c := commands{p}
	cmd := &cobra.Command{
		Use:     "drop-in",
		Short:   `Serve Nomad's mode = "bridge" jobs, or stop doing so`,
		Example: "  nomad-bridge-cni drop-in install",
		Args:    cobra.NoArgs,
		RunE:    c.Refuse("drop-in: say install or remove"),
	}
	cmd.AddCommand(c.installCommand(), c.removeCommand())
	return []*cobra.Command{cmd}
}

func (c commands) installCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "install [DIR]",
		Short: "Link the stock plugins' names to this binary, and print the cni_path line",
		Long: `Make links named loopback, bridge, firewall and portmap in DIR (default ` + defaultDir + `).
Put the printed line in Nomad's client block and restart Nomad. It keeps the directories
of the client's cni_path. Running allocations are not disturbed.
Settings are read from ` + settingsFile + `.`,
		Example: "  nomad-bridge-cni drop-in install",
		Args:    cobra.MaximumNArgs(1),
		RunE:    c.Run(c.install),
	}
}

func (c commands) removeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove [DIR]",
		Short: "Hand running containers to the stock plugins, and delete the links",
		Long: `Give each running container the rules that the stock plugins expect. Then delete the
links in DIR (default ` + defaultDir + `, and any directory that those containers were
attached through). Run it before you change cni_path.`,
		Example: "  nomad-bridge-cni drop-in remove",
		Args:    cobra.MaximumNArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		run := c.OnHost(func(ctx context.Context, h *reconcile.Host) error { return c.remove(ctx, h, args) })
		return run(cmd, args)
	}
	return cmd
}

// dropInDir returns the directory that the command's arguments name, or the default.
func dropInDir(args []string) (string, error) {
	if len(args) == 0 {
		return defaultDir, nil
	}
	if strings.ContainsAny(args[0], ":\"\n") {
		return "", command.Usagef("DIR: %q cannot be part of cni_path; choose one without colons and quotes", args[0])
	}
	return filepath.Abs(args[0])
}

func (c commands) install(_ context.Context, args []string) error {
	dir, err := dropInDir(args)
	if err != nil {
		return err
	}
	if err := c.Locate(); err != nil {
		return err
	}
	// A line that lacked one of the client's directories would break its other networks.
	if err := c.Where.RequirePluginDirs(); err != nil {
		return command.Usagef("%w; correct that, or set CNI_PATH", err)
	}
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	if err := makeLinks(dir, binary); err != nil {
		return err
	}
	stock := c.stockPath(dir)
	_, err = findStock(config.TypeBridge, stock)
	builtin := loadSettings(c.Features.Schema()).builtin()
	if err != nil && !builtin {
		c.Notef("the drop-in needs the stock plugins: %v", err)
	}
	return c.printCNIPath(dir, stock)
}

// printCNIPath prints the line for Nomad's configuration that puts dir before the stock directories.
func (c commands) printCNIPath(dir string, stock []string) error {
	path := strings.Join(append([]string{dir}, stock...), ":")
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Dir     string `json:"dir"`
			CNIPath string `json:"cniPath"`
		}{dir, path})
	}
	return c.Println(fmt.Sprintf("# Put this in the client block of Nomad's configuration, and restart Nomad.\ncni_path = %q", path))
}

// stockPath returns the directories that follow the drop-in's in cni_path.
func (c commands) stockPath(own string) []string {
	given := slices.DeleteFunc(slices.Clone(c.Where.PluginDirs), func(dir string) bool { return dir == own })
	defaults := config.DefaultPluginPath()
	if len(given) > 0 && !slices.Equal(given, defaults) {
		return given
	}
	// Older Nomad releases report no plugin at all if cni_path has an empty or missing directory.
	path := []string{defaults[0]}
	for _, dir := range defaults[1:] {
		plugins, _ := os.ReadDir(dir) // A missing directory has none.
		if len(plugins) > 0 {
			path = append(path, dir)
		}
	}
	return path
}

func (c commands) remove(ctx context.Context, h *reconcile.Host, args []string) error {
	dir, err := dropInDir(args)
	if err != nil {
		return err
	}
	removed, handed, err := uninstall(ctx, h, dir)
	printErr := c.printRemoved(removed, handed, err)
	return errors.Join(err, printErr)
}

// printRemoved says what a hand-over has done, even one that ended in failure.
func (c commands) printRemoved(removed, handed []string, failure error) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Removed    []string `json:"removed"`
			HandedOver []string `json:"handedOver"`
			Errors     []string `json:"errors"`
		}{command.ListOf(removed), command.ListOf(handed), command.Messages(failure)})
	}
	return c.Println(fmt.Sprintf("Removed %s, and handed %s to the stock plugins.",
		command.Count(len(removed), "link"), command.Count(len(handed), "running container")))
}
