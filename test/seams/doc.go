// Package seams tests, from the source, that the core knows no feature, and that the manual's links
// and files are sound. TestPluginWithNoFeature in test/integration runs the plugin that
// featureless/ builds.
package seams
