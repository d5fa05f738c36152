// Package toolcommand adds to package command what a command of nomad-bridge needs: a way to Nomad's API, and
// to the agents through that. It builds on every system.
//
// A feature brings commands by implementing [Commander], and they get their facts with [Ask]. A command need
// do nothing about the nodes that do not answer. The [Program] names them, and makes the exit status 1.
package toolcommand
