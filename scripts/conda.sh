# shellcheck shell=sh
# conda_install FOLDER PACKAGE...: from conda-forge, with the first of its installers that is there. Needs apt.sh.
conda_install() {
    folder=$1
    shift
    case $folder in /*) ;; *) folder=$PWD/$folder ;; esac
    for conda in micromamba mamba conda; do
        if has $conda; then
            $conda create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" && return
        fi
    done
    return 1
}
