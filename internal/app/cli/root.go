package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model/config"
)

// app is one run of an operator's command.
type app struct{ *hostcommand.Program }

// Run serves the command that args name, and returns the exit status.
func Run(p command.Process, args []string, features reconcile.Features) command.Status {
	a := &app{&hostcommand.Program{Program: command.Program{Process: p, Name: config.PluginName}, Features: features}}
	return a.Execute(a.rootCommand(), args)
}

// checkers returns the features that add to doctor.
func (a *app) checkers() []survey.Checker { return reconcile.Implementing[survey.Checker](a.Features) }

// commands lists the subcommands. Cobra has help and completion.
func (a *app) commands() []*cobra.Command {
	commands := []*cobra.Command{
		a.initCommand(),
		a.doctorCommand(),
		a.listCommand(),
		a.historyCommand(),
		a.repairCommand(),
		a.gcCommand(),
		a.resetCommand(),
		a.migrateCommand(),
		a.versionCommand(),
	}
	for _, feature := range reconcile.Implementing[hostcommand.PluginCommander](a.Features) {
		commands = append(commands, feature.PluginCommands(a.Program)...)
	}
	return commands
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   config.PluginName,
		Short: "Prepare, inspect and mend the container networks of this host",
		Long: `A CNI plugin that runs standard plugins as one transaction. With a command, it is
the operator's tool. It finds conflists, plugins and Docker where Nomad's configuration
says. Flags, NETCONFPATH and CNI_PATH override that.

Exit status: 0 success, 1 a problem was found or remains, 2 wrong usage or input,
3 no privilege or no lock.`,
		Example: "  nomad-bridge-cni doctor --port 8080",
	}
	flags := root.PersistentFlags()
	a.AddLocationFlags(flags)
	flags.BoolVar(&a.JSON, "json", false, "print one JSON document")
	flags.DurationVar(&a.Timeout, "timeout", 5*time.Minute, "give up after this long")
	_ = root.MarkPersistentFlagDirname("config-dir") // fails only for an unknown flag
	root.AddCommand(a.commands()...)
	a.addCompletion(root)
	// Cobra's own --version needs a template, and with one the linker keeps every
	// exported method of the program.
	showVersion := root.Flags().Bool("version", false, "print the release number")
	root.RunE = a.Run(func(context.Context, []string) error {
		if *showVersion {
			return a.printVersion()
		}
		return command.Usagef("name a command; see '%s --help'", config.PluginName)
	})
	return root
}

// addCompletion adds cobra's command. Left alone, that prints its help as the script
// of a shell that it does not know, and succeeds.
func (a *app) addCompletion(root *cobra.Command) {
	root.SetOut(a.Stdout) // the command takes its writer now
	root.InitDefaultCompletionCmd()
	if cmd, _, err := root.Find([]string{"completion"}); err == nil {
		cmd.Example = "  source <(nomad-bridge-cni completion bash)"
		cmd.Args = cobra.ArbitraryArgs
		cmd.RunE = a.Refuse("completion: name a shell: bash, zsh, fish or powershell")
	}
}
