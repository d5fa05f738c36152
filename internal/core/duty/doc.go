// Package duty is what the agent and the features that work inside it have in common.
//
// A duty is a goroutine that lasts as long as the agent. A feature brings its own by
// implementing [Bringer], and works on the host through [Agent], so that the watchdog and
// /healthz cover that work. A feature with inputs of which the kernel says nothing
// implements [InputWatcher].
//
// A [Watcher] hears of the kernel's changes to links, routes, sysctls and rules. It says
// where to look, and never what is wrong.
package duty
