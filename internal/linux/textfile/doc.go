// Package textfile reads files that people write, as their editors save them. It builds on every system.
package textfile
